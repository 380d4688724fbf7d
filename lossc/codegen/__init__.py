"""Loop IR to text. Knows no particular loss."""
