"""Reading and writing weights: the model file, Darknet files, Hugging Face Hub trunks, and transfer."""
