"""What a run can train: a detector, or a trunk by classification or feature distillation."""
