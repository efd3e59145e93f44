"""Output files: annotated images and videos, charts, and detections as JSON, CSV, COCO results or YOLO labels."""
