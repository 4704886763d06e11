"""`evaluate`: loss, faithfulness, the health of the bank, and accuracy on tasks."""
