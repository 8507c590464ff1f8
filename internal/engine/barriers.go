package engine

// barriers stand for "this block, in every instance of its module". With one between them,
// n instances after n instances cost 2n waits.
type barriers struct {
	nodes   []*step // by node id; nil where the one cell will do
	modules []*step // by module id: the keys of every call on the way to it are known
	groups  map[*component]*groupBarriers
}

// To the rest of the graph a cycle group is one block.
type groupBarriers struct{ ready, done step }

func (w *walk) initBarriers() {
	b := &w.barriers
	b.nodes, b.modules = make([]*step, len(w.blocks.nodes)), make([]*step, len(w.blocks.modules))
	b.groups = map[*component]*groupBarriers{}
	for _, m := range w.blocks.modules {
		if m.repeated {
			b.modules[m.id] = w.newStep(m, func(s *step) { w.needEvery(s, m.call) })
			for _, n := range m.nodes {
				b.nodes[n.id] = w.newStep(n, func(s *step) { w.needEvery(s, n) })
			}
		}
	}
	for _, c := range w.blocks.components {
		if c.cyclic {
			g := &groupBarriers{}
			g.ready.init(w.run, c.members[0], func() { w.needOutside(&g.ready, c) })
			g.done.init(w.run, c.members[0], func() {
				for _, n := range c.members {
					g.done.need(w.every(n), nil)
				}
			})
			b.groups[c] = g
		}
	}
}

// every is done when the node is, in every instance of its module.
func (w *walk) every(n *node) *step {
	if n.module.repeated {
		return w.barriers.nodes[n.id]
	}
	return &w.only[n.module.id].cell(n).step
}

// done is what a node outside n's component waits for.
func (w *walk) done(n *node) *step {
	if n.component.cyclic {
		return &w.barriers.groups[n.component].done
	}
	return w.every(n)
}

func (w *walk) needEvery(s *step, n *node) {
	if n.module.repeated && !s.need(w.barriers.modules[n.module.id], nil) {
		return
	}
	none := true
	for c := range w.cellsOf(n) {
		s.need(&c.step, nil)
		none = false
	}
	if none && w.ordered() { // order passes through a module even when it has no instances
		w.needOutside(s, n.component)
	}
}

func (w *walk) needOutside(s *step, c *component) {
	for e := range c.outside() {
		s.need(w.done(e.to), e.at)
	}
}
