"""What every reader and writer of files may use. It deals in arrays, and knows no buffer."""
