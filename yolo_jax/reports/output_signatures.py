"""Regular expressions for the first bytes of each output format. The overwrite guard replaces only a matching file."""

DETECTIONS_JSON_PATTERN = rb'\[\s*(\]|\{"image": "(\\.|[^"])*", "(detections|frame)")'
DETECTIONS_CSV_PATTERN = rb"image,frame,label,score,"
# Other tools write COCO results with the same keys, so ours start with white space that no JSON encoder emits.
COCO_RESULTS_HEADER = b"[ \t"
COCO_RESULTS_PATTERN = rb"\[ \t\n"
EVALUATION_REPORT_PATTERN = rb'\{\s*"map": '
LABEL_ERRORS_PATTERN = rb'\[\n(\]|\{"image": "(\\.|[^"])*", "kind": .*, "label_file": )'
DATASET_CHECK_PATTERN = rb'\{\s*"images": \d+,\s*"objects": '
