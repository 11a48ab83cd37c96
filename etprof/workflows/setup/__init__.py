"""What every workflow does before it measures: read the arguments and prepare the process."""
