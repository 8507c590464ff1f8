package stage

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/v2"
	"github.com/zclconf/go-cty/cty"

	"github.com/terrace-iac/terrace/internal/backend"
	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/limit"
	"github.com/terrace-iac/terrace/internal/stack/unit"
)

const defaultState, workspacesDir = "terraform.tfstate", "terraform.tfstate.d"

func namedLikeState(name string) bool { return strings.HasSuffix(name, ".tfstate") }

// isState knows a state by its name or, since a backend may call it anything, by how it starts.
func isState(path string) bool {
	if namedLikeState(path) {
		return true
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = f.Close() }()
	head := make([]byte, 256)
	n, _ := io.ReadFull(f, head)
	head = head[:n]
	return bytes.HasPrefix(head, []byte("{")) && bytes.Contains(head, []byte(`"serial"`)) && bytes.Contains(head, []byte(`"lineage"`))
}

type rival struct{ from, to string }

// placeState copies a state where there is none, or over a copy that nothing has changed since.
func (c *copier) placeState(from, to string) error {
	fresh, old := unit.ReadSnapshot(from), unit.ReadSnapshot(to)
	switch hash := unit.Hash(string(fresh.Data)); {
	case fresh.Err != nil || old.Err != nil:
		return cmp.Or(fresh.Err, old.Err)
	case len(fresh.Data) == 0:
	case len(old.Data) > 0 && !bytes.Equal(fresh.Data, old.Data) && c.notes.States[to] != unit.Hash(string(old.Data)):
		if r := (rival{from, to}); !slices.Contains(c.rivals, r) {
			c.rivals = append(c.rivals, r)
		}
	default:
		if c.notes.States[to] != hash {
			c.notes.States[to], c.notes.changed = hash, true
		}
		if !bytes.Equal(fresh.Data, old.Data) {
			return backend.WritePrivate(to, fresh.Data)
		}
	}
	return nil
}

func checkRivals(c *unit.Config, rivals []rival) (diags hcl.Diagnostics) {
	if rivals == nil {
		return nil
	}
	name, inside := statePath(c)
	for _, r := range rivals {
		live := inside && (r.to == filepath.Join(c.Place.Dir, name) || within(filepath.Join(c.Place.Dir, workspacesDir), r.to))
		switch {
		case live && unit.ReadSnapshot(r.to).Follows(unit.ReadSnapshot(r.from)):
			diags = diags.Extend(diag.Warning(hcl.Range{}, "Stale copy of the state", fmt.Sprintf(
				"%s is older than the unit's state, %s, and is not used. Delete it: Terragrunt would copy it over the newer one.", r.from, r.to)))
		case live:
			diags = diags.Extend(diag.Error(hcl.Range{}, "This unit has two states", fmt.Sprintf(
				"It runs on %s, but %s is newer or has another history. Keep the right one at the first path, and move the other out of the unit.", r.to, r.from)))
		case filepath.Base(r.to) != defaultState:
			diags = diags.Extend(diag.Warning(hcl.Range{}, "A state was not copied", fmt.Sprintf(
				"%s differs from %s, and a state is never overwritten. Delete the second if it is only an old copy.", r.from, r.to)))
		}
	}
	return diags
}

// remoteStatePath is where remote_state keeps the state, if that depends on the working directory.
func remoteStatePath(r *unit.RemoteState) (string, bool) {
	return localPath(r.Backend, r.Config["path"])
}

func localPath(backendType string, path cty.Value) (string, bool) {
	name := defaultState
	if path != cty.NilVal && path.Type() == cty.String && path.IsKnown() && !path.IsNull() && path.AsString() != "" {
		name = path.AsString()
	}
	return name, backendType == "local" && !filepath.IsAbs(name)
}

// statePath is where the staged unit keeps its state, if that depends on the working directory.
func statePath(c *unit.Config) (string, bool) {
	if c.RemoteState != nil {
		return remoteStatePath(c.RemoteState)
	}
	entries, _ := os.ReadDir(c.Place.Dir) // loading the module reports what cannot be read
	for _, e := range entries {
		if !isCode(e.Name()) {
			continue
		}
		src, _ := limit.Source.ReadFile(filepath.Join(c.Place.Dir, e.Name()))
		if !bytes.Contains(src, []byte("backend")) {
			continue
		}
		file, diags := config.ParseFile(src, e.Name())
		if diags.HasErrors() {
			continue
		}
		for _, terraform := range blocksOf(file.Body, "terraform") {
			if found := blocksOf(terraform.Body, "backend", "type"); len(found) > 0 {
				path := cty.NilVal
				if attributes, _ := found[0].Body.JustAttributes(); attributes["path"] != nil {
					path, _ = attributes["path"].Expr.Value(nil)
				}
				return localPath(found[0].Labels[0], path)
			}
		}
	}
	return defaultState, true
}

func blocksOf(body hcl.Body, kind string, labels ...string) hcl.Blocks {
	content, _, _ := body.PartialContent(&hcl.BodySchema{Blocks: []hcl.BlockHeaderSchema{{Type: kind, LabelNames: labels}}})
	return content.Blocks
}

// CheckStranded is Stage's check for a stranded state, for those who read a unit's state without staging it.
func CheckStranded(c *unit.Config) (diags hcl.Diagnostics) {
	if c.RemoteState != nil {
		if _, inside := remoteStatePath(c.RemoteState); !inside {
			return nil
		}
	}
	others := formerDirs(c)
	if others == nil {
		return nil
	}
	main, inside := statePath(c)
	if !inside {
		return nil
	}
	for _, dir := range others {
		names, _ := fs.Glob(os.DirFS(dir), workspacesDir+"/*/"+defaultState)
		for _, name := range append(names, main) {
			from, to := filepath.Join(dir, name), filepath.Join(c.Place.Dir, name)
			if stranded(unit.ReadSnapshot(from), unit.ReadSnapshot(to), unit.ReadSnapshot(filepath.Join(c.Dir, name))) {
				diags = diags.Extend(diag.Error(c.SourceRange, "This unit's state is stranded", fmt.Sprintf(
					"The checkout has moved, or the unit's source or download dir has changed, so it now runs in another folder than the one that holds its state. A plan would create everything again.\n\n"+
						"To go on with that state:\n  mkdir -p %q\n  mv %q %q\n\nTo start afresh, move that file out of the cache.", filepath.Dir(to), from, to)))
			}
		}
	}
	return diags
}

// stranded compares a state in a former working directory with the present one's, which may be
// no more than a copy of the one beside the unit's file.
func stranded(former, present, beside unit.Snapshot) bool {
	if len(former.Resources) == 0 && !former.Damaged || present.Follows(former) {
		return false
	}
	return len(present.Data) == 0 || bytes.Equal(present.Data, beside.Data) || former.Follows(present)
}

// formerDirs lists the other folders that the unit has run in. In a download dir that units share,
// only those under the unit's present hash are known to be its own.
func formerDirs(c *unit.Config) (dirs []string) {
	tops := []string{filepath.Join(c.Dir, unit.CacheDirName)}
	if downloads := filepath.Dir(c.Place.Cache); !within(c.Dir, downloads) {
		tops = append(tops, c.Place.Cache)
	} else if downloads != tops[0] {
		tops = append(tops, downloads)
	}
	for _, top := range tops {
		_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
			switch {
			case err != nil || !entry.IsDir():
				return nil
			case path == c.Place.Dir || path != top && strings.HasPrefix(entry.Name(), "."):
				return fs.SkipDir
			}
			if _, err := os.Stat(filepath.Join(path, unitManifest)); err != nil {
				return nil
			}
			dirs = append(dirs, path)
			return fs.SkipDir
		})
	}
	return dirs
}
