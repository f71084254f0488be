"""What every layer needs: arguments, arrays, paths and masks."""
