name: Site

# To publish, choose "GitHub Actions" under Settings > Pages, and then run this workflow.
on: workflow_dispatch

permissions:
  contents: read
  pages: write
  id-token: write

jobs:
  publish:
    runs-on: ubuntu-latest
    environment: github-pages
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: make site
      - uses: actions/upload-pages-artifact@v5
        with:
          path: .site/html
      - uses: actions/deploy-pages@v5
