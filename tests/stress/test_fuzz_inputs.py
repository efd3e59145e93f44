"""Long fuzzing runs. Each corrupt file must be read, or raise `UserError`, within limits on memory and time."""

import collections
import resource
import signal

import pytest

from tests.support import fuzzing

pytestmark = pytest.mark.stress

MAX_MEMORY_BYTES = 4 << 30
CASE_TIMEOUT_SECONDS = 10


@pytest.fixture
def resource_limits():
    """Limits the process's memory, and makes SIGALRM fail the test."""

    def fail_on_timeout(*_):
        pytest.fail(f"A case took over {CASE_TIMEOUT_SECONDS} seconds.")  # A BaseException, which no reader catches.

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, hard_limit))
    previous_handler = signal.signal(signal.SIGALRM, fail_on_timeout)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous_handler)
    resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


@pytest.mark.usefixtures("resource_limits")
@pytest.mark.parametrize(
    ("create_corpus", "read_mutated_input", "case_count"),
    [
        (fuzzing.create_dataset_corpus, fuzzing.read_mutated_dataset, 20_000),
        (fuzzing.create_model_corpus, fuzzing.load_mutated_model, 2_000),
    ],
    ids=["datasets", "models"],
)
def test_corrupt_inputs_are_read_or_raise_user_error(create_corpus, read_mutated_input, case_count):
    corpus = create_corpus()
    outcome_counts = collections.Counter()
    for seed in range(case_count):
        signal.alarm(CASE_TIMEOUT_SECONDS)
        try:
            outcome_counts[fuzzing.run_case(read_mutated_input, corpus, seed)] += 1
        except BaseException as error:
            error.add_note(f"seed={seed}")
            raise
    assert outcome_counts.keys() == {"read", "rejected"}
