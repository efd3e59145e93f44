from tests.support.commands import use_temporary_working_directory  # noqa: F401
