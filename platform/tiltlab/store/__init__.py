"""The study folder, on disk and in S3."""
