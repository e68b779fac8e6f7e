version: 2
name: auto
functions:
- digest: ca16318eb46f386e
  segments:
  - save:
    - everything
    piece: 0
  - save:
    - dot_0
    - dot_1
    piece: 1
  - save:
    - dot_0
    piece: 4
  - save:
    - everything
    piece: 5
