"""The weighted sum of stored models, in pieces that bound its memory. It knows no format."""
