"""Host-side data handling: label readers, image decoding, auditing, splitting and batching."""
