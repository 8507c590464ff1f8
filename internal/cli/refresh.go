package cli

import (
	"context"

	"github.com/terrace-iac/terrace/internal/engine"
	"github.com/terrace-iac/terrace/internal/workdir"
)

func refreshCommand() command {
	return command{
		name: "refresh", summary: "Bring the state in line with the real objects",
		about:   "It does not ask. To see the changes first, run apply -refresh-only.",
		example: "terrace refresh",
		setup: func(f *flags) action {
			p := &planFlags{refreshOnly: true}
			p.scope(f)
			f.stateFiles()
			f.ignored("refresh")
			return func(ctx context.Context, r *run, _ []string) { runRefresh(ctx, r, p) }
		},
	}
}

func runRefresh(ctx context.Context, r *run, flags *planFlags) {
	o, diags := flags.options(r)
	if !r.ok(diags) {
		return
	}
	w := r.open(ctx)
	if w == nil {
		return
	}
	prepared := r.prepare(ctx, w, o.Mode, workdir.Refreshing)
	if prepared == nil {
		return
	}
	p, diags := r.planQuietly(ctx, prepared, o)
	if !r.ok(diags) {
		return
	}
	if result, ok := r.applyQuietly(ctx, w, prepared, p, engine.Approval{Stages: engine.StagesOne}); ok {
		r.view.Outputs(result.State.Outputs)
	}
}
