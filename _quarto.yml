project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    tbl-colwidths: false
    grid:
      body-width: 960px
    # nbdev's source links need a hosted repository, which there is not yet.
    include-in-header:
      text: '<style>a[href*="blob/main/vocnb"] { display: none }</style>'

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Tutorials
        contents: 00_tutorials/*.ipynb
      - section: Manual
        contents: docs/*.md
      - section: core
        contents: 01_core/*.ipynb
      - section: dsp
        contents: 02_dsp/*.ipynb
      - section: plot
        contents: 03_plot/*.ipynb
      - section: prob
        contents: 04_prob/*.ipynb
      - section: text
        contents: 04_text/*.ipynb
      - section: layers
        contents: 05_layers/*.ipynb
      - section: models
        contents: 06_models/**/*.ipynb
      - section: losses
        contents: 07_losses/*.ipynb
      - section: infer
        contents: 08_infer/*.ipynb
      - section: data
        contents: 09_data/*.ipynb
      - section: systems
        contents: 10_systems/*.ipynb
      - section: train
        contents: 11_train/*.ipynb
      - section: lab
        contents: 12_lab/*.ipynb
      - section: cli
        contents: 13_cli/*.ipynb

metadata-files: [nbdev.yml]
