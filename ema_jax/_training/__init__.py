"""Around the train step: early stopping, BatchNorm statistics and reports."""
