package engine

// await makes s wait for all that the cell's node must follow, whatever it goes on to read.
func (c *cell) await(s *step) bool {
	w, n := c.walk, c.node
	if w.ordered() && n.component.cyclic && !s.need(&w.barriers.groups[n.component].ready, nil) {
		return false
	}
	if n.kind == wholeNode {
		c.awaitContents()
		return !s.Waiting()
	}
	for _, e := range n.edges {
		switch inside := e.to.component == n.component; {
		case inside && e.ref == nil:
			c.awaitStructure(s, e)
		case inside || e.kind == calculatedEdge || !w.ordered():
		case n.waitsNear(e):
			c.in.needNear(s, e)
		default:
			s.need(w.done(e.to), e.at)
		}
	}
	return !s.Waiting()
}

// waitsNear reports whether an edge leaves out the other instances of the node's module.
// The peers, too, do not tie a resource to the resources of those.
func (n *node) waitsNear(e edge) bool {
	return !e.to.component.cyclic && (e.to.module.apart || n.kind == resourceNode && e.to.kind == resourceNode)
}

// near is the module instance, this one or one around it, that holds a node or calls the node's module.
func (in *moduleInstance) near(n *node) *moduleInstance {
	for in.module != n.module && in.module != n.module.parent {
		in = in.caller
	}
	return in
}

// needNear waits for a node in this module instance, in one around it, or in the instances of one of its calls.
func (in *moduleInstance) needNear(s *step, e edge) {
	if in = in.near(e.to); in.module == e.to.module {
		s.need(&in.cell(e.to).step, e.at)
	} else if call := in.cell(e.to.module.call); s.need(&call.step, e.at) {
		for _, inner := range call.modules {
			s.need(&inner.cell(e.to).step, e.at)
		}
	}
}

// awaitStructure follows an edge inside a cycle group that no expression will read.
func (c *cell) awaitStructure(s *step, e edge) {
	if c.walk.kind == recalling && e.kind != moduleEdge {
		return
	}
	in := c.in
	for in.module != e.to.module {
		in = in.caller
	}
	s.read(&in.cell(e.to).step, e.at)
}

// awaitContents waits for everything in one module instance, and for nothing in its siblings.
func (c *cell) awaitContents() {
	for _, e := range c.node.edges {
		switch to := e.to; {
		case !c.walk.ordered() && to.kind != outputNode:
		case to.module == c.node.module:
			c.read(&c.in.cell(to).step, e.at)
		default:
			c.read(&c.in.cell(to.module.call).all, e.at)
		}
	}
}
