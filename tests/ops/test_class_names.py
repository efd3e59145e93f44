import pytest

from yolo_jax.ops.class_names import VOC_CLASSES, fold_class_name, match_class_names


@pytest.mark.parametrize(
    "name", ["potted plant", "Potted  Plant", " POTTED\tplant ", "potted_plant", "potted-plant", "potted\u00a0plant"]
)
def test_match_class_names_ignores_case_and_separators(name):
    assert match_class_names([name], VOC_CLASSES) == [VOC_CLASSES.index("pottedplant")]
    assert match_class_names(["PottedPlant"], ["cat", name]) == [1]


def test_match_class_names_ignores_separator_before_number():
    assert match_class_names(["Class 1", "class_2", "3 d"], ["class2", "class1", "3D"]) == [1, 0, 2]


@pytest.mark.parametrize(("a", "b"), [("1 1", "11"), ("1_2", "12"), ("1-2", "12"), ("B-", "B"), ("z -1", "z 1")])
def test_match_class_names_keeps_signs_and_digit_separators(a, b):
    assert match_class_names([a], [b]) == [None]


def test_match_class_names_requires_exact_spelling_if_ambiguous():
    assert match_class_names(["hot dog", "hotdog"], ["hotdog", "hot dog"]) == [1, 0]
    assert match_class_names(["Hot Dog"], ["hotdog", "hot dog"]) == [None]
    assert match_class_names(["Hot Dog", "hot_dog"], ["hotdog"]) == [None, None]


def test_fold_class_name_keeps_spaces_in_sort_order():
    assert sorted(["ab", "A z"], key=fold_class_name) == ["A z", "ab"]
