package engine

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/plan"
	"github.com/terrace-iac/terrace/internal/state"
)

// A delete that is put off outlasts the stage that points its provider somewhere else. The run
// remembers where the object lives, but the run may stop. So the object's footing says that it is
// stranded. The next run looks for it on the old server, which create_before_destroy has kept as a
// deposed object, and never takes "not found" to mean "gone".

// formerFooting is no block's address.
const formerFooting = "(former)"

func stranded(o *state.Object) bool { return o != nil && slices.Contains(o.Footing, formerFooting) }

// noteStranded runs before the stage changes anything.
func (a *applier) noteStranded(s *step) {
	var updates []state.Update
	for _, c := range a.plan.Changes {
		if stored := a.current(c.Addr); c.Deferred != nil && c.PriorProvider && stored != nil && !stranded(stored) {
			noted := *stored
			noted.Footing = append([]string{formerFooting}, stored.Footing...)
			updates = append(updates, state.Update{Addr: c.Addr, Object: &noted})
		}
	}
	if len(updates) > 0 {
		a.commit(s, nil, updates...)
	}
}

// home is the walk that configures providers as they were when an object was last seen.
func (r *recollections) home(a addr.Object, earlier *history, now *state.State) *walk {
	origin := cmp.Or(earlier.origins[a], now)
	if !stranded(origin.Objects[a]) {
		return r.of(origin)
	}
	r.mu.Lock()
	if r.former[origin] == nil {
		r.former[origin] = beforeReplacements(origin)
	}
	former := r.former[origin]
	r.mu.Unlock()
	return r.of(former)
}

// beforeReplacements puts deposed objects back in their places.
func beforeReplacements(s *state.State) *state.State {
	former := s.Clone()
	for _, a := range s.Addresses() {
		if a.Deposed != "" {
			former.Objects[a.Current()] = s.Objects[a]
		}
	}
	return former
}

// adrift reports whether an object was stranded by an earlier run, and so may be anywhere.
func (p *planner) adrift(a addr.Object) bool {
	return stranded(cmp.Or(p.earlier.origins[a], p.stored).Objects[a])
}

// checkGone refuses to drop an object that was perhaps looked for in the wrong place.
func (p *planner) checkGone(s subject) hcl.Diagnostics {
	if !p.adrift(s.addr) || p.plan.Mode == plan.RefreshOnly && anyContains(p.plan.Targets, s.addr.ResourceInstance) {
		return nil
	}
	return diag.Error(hcl.Range{}, "An object may be left on its old server", fmt.Sprintf(
		"The delete of %s was put off by a run that then stopped. Its provider's configuration may have changed since, and the provider does not find it. "+
			"Point the provider at the old server and apply with -target; or delete the object by hand, and then run:\n  terrace apply -refresh-only -target='%s'", s.addr, s.addr.ResourceInstance))
}
