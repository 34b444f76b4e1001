"""`rrl report`: reads run folders, groups the seeds of each setting, and writes a table, a CSV file and a page."""
