"""What is built on a solve."""
