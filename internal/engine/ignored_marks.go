package engine

import (
	"slices"

	"github.com/zclconf/go-cty/cty"
)

// keepIgnoredMarks gives the sensitive paths after ignore_changes, where a value keeps its old marks too.
func (r *resourceFacts) keepIgnoredMarks(prior object, planned cty.Value, configured []cty.Path) []cty.Path {
	if len(prior.sensitive)+len(configured) == 0 {
		return nil
	}
	ignored := r.ignoredIn(planned)
	same := func(path cty.Path) bool { return !differs(valueAt(prior.Value, path), valueAt(planned, path)) }
	// A path that the old object lacks is not ignored, so a secret that arrives there stays one.
	paths := slices.DeleteFunc(slices.Clone(configured), func(path cty.Path) bool { return under(path, ignored) && same(path) })
	for _, path := range prior.sensitive {
		if under(path, ignored) {
			paths = append(paths, path)
		}
	}
	for _, path := range ignored {
		if under(path, prior.sensitive) && !under(path, paths) && same(path) { // all that is left of a larger secret
			paths = append(paths, path)
		}
	}
	return paths
}

// ignoredIn lists what ignore_changes covers in an object. On anything but a map, a last ["key"] means the whole value.
func (r *resourceFacts) ignoredIn(v cty.Value) []cty.Path {
	if r.IgnoreAllChanges {
		return []cty.Path{nil}
	}
	paths := slices.Clone(r.IgnoreChanges)
	for i, path := range paths {
		last := len(path) - 1
		if step, ok := path[last].(cty.IndexStep); ok && step.Key.Type() == cty.String && !valueAt(v, path[:last]).Type().IsMapType() {
			paths[i] = path[:last]
		}
	}
	return paths
}

func under(path cty.Path, roots []cty.Path) bool { return slices.ContainsFunc(roots, path.HasPrefix) }
