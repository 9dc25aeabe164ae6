"""What is built on a solve or a worst case: the MLE nominal, the collapse point, and training with optax."""
