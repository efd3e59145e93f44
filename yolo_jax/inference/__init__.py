"""The prediction pipeline: input discovery, decoding, tiling and batched inference on images, videos and streams."""
