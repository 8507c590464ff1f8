# Plans each pull request, and applies that very plan once a reviewer approves. See README.md beside this file.
name: terrace

on:
  pull_request:
    paths: [infra/**]

permissions:
  contents: read

env:
  TERRACE_VERSION: main # pin a tag or a commit
  TF_IN_AUTOMATION: "1"
  TF_INPUT: "0"

defaults:
  run:
    shell: bash
    working-directory: infra

jobs:
  plan:
    # A plan runs the branch's code with your credentials, and a fork gets none.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    outputs:
      changes: ${{ steps.plan.outputs.changes }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: stable
          cache: false
      - run: go install -tags grpcnotrace "github.com/terrace-iac/terrace/cmd/terrace@$TERRACE_VERSION"
      # Sign in to your cloud here, with a role that can read and take the state lock.
      - run: terrace init -lockfile=readonly
      - name: Plan
        id: plan
        run: |
          status=0
          terrace plan -lock-timeout=5m -detailed-exitcode -out="$RUNNER_TEMP/plan" || status=$?
          case $status in
            0) echo "No changes." >>"$GITHUB_STEP_SUMMARY" ;;
            2) echo changes=true >>"$GITHUB_OUTPUT"
               terrace show -no-color "$RUNNER_TEMP/plan" | sed 's/^/    /' >>"$GITHUB_STEP_SUMMARY" ;;
            *) exit "$status" ;;
          esac
      - name: Encrypt the plan
        if: steps.plan.outputs.changes
        env:
          PLAN_KEY: ${{ secrets.PLAN_KEY }}
        run: gpg --batch --passphrase-fd 0 --symmetric "$RUNNER_TEMP/plan" <<<"${PLAN_KEY:?add the secret PLAN_KEY}"
      - uses: actions/upload-artifact@v4
        if: steps.plan.outputs.changes
        with:
          name: plan
          path: ${{ runner.temp }}/plan.gpg
          retention-days: 3
          overwrite: true

  apply:
    needs: plan
    if: needs.plan.outputs.changes
    runs-on: ubuntu-latest
    environment: production # give it required reviewers, or every pull request is applied at once
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: stable
          cache: false
      - run: go install -tags grpcnotrace "github.com/terrace-iac/terrace/cmd/terrace@$TERRACE_VERSION"
      # Sign in to your cloud here, with a role that can make changes.
      - run: terrace init -lockfile=readonly
      - uses: actions/download-artifact@v4
        with:
          name: plan
          path: ${{ runner.temp }}
      - name: Decrypt the plan
        env:
          PLAN_KEY: ${{ secrets.PLAN_KEY }}
        run: gpg --batch --passphrase-fd 0 --output "$RUNNER_TEMP/plan" --decrypt "$RUNNER_TEMP/plan.gpg" <<<"$PLAN_KEY"
      - name: Apply
        run: |
          status=0
          terrace apply -lock-timeout=5m "$RUNNER_TEMP/plan" || status=$?
          if [[ $status == 3 ]]; then
            echo "::error title=Work is left::The approved changes were applied. A later stage needs approval: choose Re-run all jobs to plan it."
          fi
          exit "$status"
      # The runner's disk goes with the job, and with it any work that the backend did not take.
      - name: Encrypt what was not saved
        if: failure() && hashFiles('infra/errored.tfstate') != ''
        env:
          PLAN_KEY: ${{ secrets.PLAN_KEY }}
        run: gpg --batch --passphrase-fd 0 --symmetric errored.tfstate <<<"$PLAN_KEY"
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: errored-state-${{ github.run_attempt }}
          path: infra/errored.tfstate.gpg
          if-no-files-found: ignore
