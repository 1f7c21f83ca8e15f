name: Site

on:
  workflow_call:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1" # for the download counts

permissions:
  contents: read
  id-token: write
  pages: write

jobs:
  deploy:
    runs-on: ubuntu-24.04
    concurrency: site
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/configure-pages@v5
        id: pages
      - run: make .tools/venv/ready
      - run: .tools/venv/bin/python -m release site build-site --github --url "$URL"
        env:
          GH_TOKEN: ${{ github.token }}
          URL: ${{ steps.pages.outputs.base_url }}
      - uses: actions/upload-pages-artifact@v3
        with: { path: build-site }
      - uses: actions/deploy-pages@v4
        id: deploy
