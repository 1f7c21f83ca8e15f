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
      - uses: actions/checkout@v6
      - run: make .tools/venv/ready
      - run: |
          url=$(gh api "repos/$GITHUB_REPOSITORY/pages" --jq .html_url)
          .tools/venv/bin/python -m release site build-site --github --url "$url"
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: actions/upload-pages-artifact@v5
        with: { path: build-site }
      - uses: actions/deploy-pages@v5
        id: deploy
