- id: permlm-correct
  name: permlm correct
  description: Proofread the prose of text, Markdown, LaTeX, HTML and subtitle files.
  language: python
  entry: permlm correct
  args: [english, --check]
  files: '(?i)\.(txt|md|markdown|mdx|qmd|rmd|tex|ltx|x?html?|srt|vtt)$'
  exclude: '(^|/)(\.permlm-words|CMakeLists|robots|(requirements|constraints)[^/]*)\.txt$'
  require_serial: true  # one process, so that the model is loaded once
