version: 1
name: full
