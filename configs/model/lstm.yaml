# Long short-term memory.
name: lstm
