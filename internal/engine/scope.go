package engine

import (
	"slices"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/graph"
	"github.com/terrace-iac/terrace/internal/plan"
	"github.com/terrace-iac/terrace/internal/state"
)

// scope is what -target and -exclude leave of the configuration. A walk does only what it is asked
// for, so targeting is a matter of what to ask for first.
type scope struct {
	blocks            *blocks
	targets, excludes []addr.Target
	// By node id: named is set on the blocks that an option names, and excluded on what depends on an excluded one.
	named, excluded []bool
	// needed is set on the blocks that a target names or depends on.
	needed []bool
	// feeds is set on what a chain of module instances depends on: an earlier link may pass it to a targeted one.
	feeds []bool
	// split holds the components with an excluded instance. Inside a cycle group, only what reads it is left out.
	split map[*component]bool
	// frozen is set once all that was asked for is planned. Whatever is asked for later is only read.
	frozen bool
}

func newScope(b *blocks, o plan.Options) *scope {
	s := &scope{blocks: b, targets: o.Targets, excludes: o.Excludes, named: make([]bool, len(b.nodes)), feeds: make([]bool, len(b.nodes)), excluded: make([]bool, len(b.nodes))}
	if !s.partial() {
		return s
	}
	options := slices.Concat(o.Targets, o.Excludes)
	var named []int
	for _, n := range b.nodes {
		if n.kind == resourceNode && slices.ContainsFunc(options, func(t addr.Target) bool { return t.Touches(n.resource.block) }) {
			s.named[n.id], named = true, append(named, n.id)
		}
	}
	s.needed = b.digraph().Reach(named)
	for _, c := range b.components {
		if len(o.Targets) > 0 && c.cyclic && slices.ContainsFunc(c.members, func(n *node) bool { return n.module.repeated }) {
			for _, n := range c.upstream() {
				s.feeds[n.id] = true
			}
		}
	}
	if len(o.Excludes) > 0 {
		waiters := b.digraph().Reversed()
		var dependents []int
		s.split = map[*component]bool{}
		for _, n := range b.nodes {
			s.split[n.component] = s.split[n.component] || s.named[n.id]
		}
		for _, n := range b.nodes {
			if s.split[n.component] {
				dependents = append(dependents, slices.DeleteFunc(slices.Clone(waiters[n.id]), func(id int) bool { return b.nodes[id].component == n.component })...)
			}
		}
		s.excluded = waiters.Reach(dependents)
	}
	return s
}

func (s *scope) partial() bool { return len(s.targets)+len(s.excludes) > 0 }

func anyContains(targets []addr.Target, a addr.ResourceInstance) bool {
	return slices.ContainsFunc(targets, func(t addr.Target) bool { return t.Contains(a) })
}

// replacedEarly tells, by node id, which blocks have create_before_destroy: their own, or that of
// a block in the plan that depends on them.
func (b *blocks) replacedEarly(o plan.Options) []bool {
	var own []int
	for _, n := range b.nodes {
		if n.kind == resourceNode && n.resource.CreateBeforeDestroy {
			own = append(own, n.id)
		}
	}
	if len(own) == 0 {
		return make([]bool, len(b.nodes))
	}
	spreading := slices.Clone(own)
	if o.Partial() && o.Mode != plan.Destroy {
		s := newScope(b, o)
		spreading = slices.DeleteFunc(spreading, func(id int) bool { return len(o.Targets) > 0 && !s.needed[id] || s.leavesOut(b.nodes[id]) })
	}
	early := b.digraph().Reach(spreading)
	for _, id := range own {
		early[id] = true
	}
	return early
}

// leavesOut reports whether -exclude leaves out every instance of a resource.
func (s *scope) leavesOut(n *node) bool {
	return s.excluded[n.id] || slices.ContainsFunc(s.excludes, func(t addr.Target) bool {
		keyed := t.Key != addr.NoKey || slices.ContainsFunc(t.Steps, func(hop addr.Step) bool { return hop.Key != addr.NoKey })
		return !keyed && t.Touches(n.resource.block)
	})
}

// isWork reports whether a walk asks for the node for its own sake.
func (n *node) isWork() bool {
	return n.kind != providerNode && n.kind != gateNode && n.kind != wholeNode
}

// roots are the steps that a plan asks for.
func (s *scope) roots(w *walk) []*step {
	var steps []*step
	for _, n := range s.blocks.nodes {
		switch {
		case s.excluded[n.id] || !n.isWork():
		case len(s.targets) == 0, n.kind == importNode && n.module.resources[n.imported.To.Resource] == nil && n.imported.To.Module == "":
			steps = append(steps, w.every(n))
		case s.named[n.id]:
			steps = append(steps, w.newStep(n, func(root *step) { s.needTargeted(w, root, n) }))
		}
	}
	return steps
}

func (s *scope) needTargeted(w *walk, root *step, n *node) {
	if n.module.repeated && !root.need(w.barriers.modules[n.module.id], nil) {
		return
	}
	for c := range w.cellsOf(n) {
		whole := addr.ResourceInstance{Module: c.in.addr, Resource: n.resource.Addr}
		if slices.ContainsFunc(s.targets, func(t addr.Target) bool { t.Key = addr.NoKey; return t.Contains(whole) }) && root.need(&c.expand, nil) {
			for _, i := range c.instances {
				if anyContains(s.targets, i.addr) {
					root.need(&i.step, nil)
				}
			}
		}
	}
}

// covers reports whether an instance that the walk has reached is to be planned.
func (s *scope) covers(i *instance) bool {
	n := i.cell.node
	switch {
	case !s.partial():
		return true
	case s.frozen || s.excluded[n.id]:
		return false
	case len(s.excludes) > 0:
		return !anyContains(s.excludes, i.addr) && !i.omitted
	default:
		// In a cycle group an instance is reached only because a targeted one needs it.
		return !s.named[n.id] || s.feeds[n.id] || n.component.cyclic || anyContains(s.targets, i.addr)
	}
}

// includes is covers for an address that may have no instance, once the walk has run.
func (s *scope) includes(w *walk, a addr.ResourceInstance) bool {
	if !s.partial() {
		return true
	}
	n := s.blocks.resourceNode(a.Block())
	if len(s.excludes) > 0 {
		return !anyContains(s.excludes, a) && (n == nil || !s.excluded[n.id])
	}
	return anyContains(s.targets, a) || n != nil && !s.named[n.id] && s.reached(w, n)
}

// spares reports whether an object is deposed and no target names it: what depends on its block does not need it gone.
func (s *scope) spares(a addr.Object) bool {
	return a.Deposed != "" && len(s.targets) > 0 && !anyContains(s.targets, a.ResourceInstance)
}

// reached reports whether the targets led the walk to a resource, or would have if its module had an instance.
func (s *scope) reached(w *walk, n *node) bool {
	vacant := true
	for c := range w.cellsOf(n) {
		if vacant = false; c.expand.Succeeded() {
			return true
		}
	}
	return vacant && s.needed[n.id]
}

// reaches reports whether an output depends on something in the plan, and on no block outside it.
func (s *scope) reaches(w *walk, output *node) bool {
	if len(s.targets) == 0 {
		return !s.excluded[output.id] || !slices.ContainsFunc(output.component.upstream(), s.leavesOut)
	}
	upstream := output.component.upstream()
	return len(upstream) > 0 && !slices.ContainsFunc(upstream, func(n *node) bool { return !s.named[n.id] && !s.reached(w, n) })
}

// skips reports whether an output depends on an instance that was left out and does not exist.
func (s *scope) skips(w *walk, output *node) bool {
	return s.partial() && slices.ContainsFunc(output.component.upstream(), func(n *node) bool {
		for c := range w.cellsOf(n) {
			if slices.ContainsFunc(c.instances, (*instance).missing) {
				return true
			}
		}
		return false
	})
}

// doomed says which objects a destroy takes: the targets and what depends on them, or all but the
// excluded and what they depend on.
func (s *scope) doomed(stored *state.State, derived map[addr.Object][]string) func(addr.Object) bool {
	if !s.partial() {
		return func(addr.Object) bool { return true }
	}
	ids, g := map[subjectKey]int{}, graph.Digraph{}
	id := func(key subjectKey) int {
		if _, ok := ids[key]; !ok {
			ids[key], g = len(g), append(g, nil)
		}
		return ids[key]
	}
	link := func(from, to subjectKey) {
		a, b := id(from), id(to)
		g[a] = append(g[a], b)
	}
	var named []int
	for a, o := range stored.Objects {
		block, dependencies := a.Block(), o.Dependencies
		if n := s.blocks.resourceNode(block); n != nil {
			dependencies = slices.Concat(dependencies, n.component.dependencies())
		}
		own := instanceKey(a.ResourceInstance.String())
		link(subjectKey{address: block.String()}, own)
		link(blockKey(block.String(), a.Module, block.Module), own)
		for _, other := range dependencies {
			link(own, blockKey(other, a.Module, block.Module))
		}
		for _, read := range slices.Concat(o.Reads, derived[a]) {
			link(own, instanceKey(read))
		}
		if anyContains(s.targets, a.ResourceInstance) || anyContains(s.excludes, a.ResourceInstance) {
			named = append(named, id(own))
		}
	}
	if len(s.targets) > 0 {
		g = g.Reversed()
	}
	reached := g.Reach(named)
	return func(a addr.Object) bool {
		return reached[ids[instanceKey(a.ResourceInstance.String())]] == (len(s.targets) > 0)
	}
}
