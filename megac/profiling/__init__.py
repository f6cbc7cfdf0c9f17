"""`--profile`: where a step's time goes, beside what the device could do."""
