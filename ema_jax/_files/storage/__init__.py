"""Files, on a disk or a bucket: listing them, reading byte ranges, and writing atomically."""
