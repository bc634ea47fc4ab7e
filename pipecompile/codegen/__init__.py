"""Print the stages' graphs and the ranks' instructions as Python source."""
