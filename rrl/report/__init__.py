"""`rrl report`: from run folders to groups of seeds, and from those to a table, a CSV file and a page."""
