project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-summary: Solution
    tbl-colwidths: false
    grid:
      body-width: 1150px

website:
  navbar:
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
