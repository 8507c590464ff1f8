package fleet

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/terrace-iac/terrace/internal/config"
	"github.com/terrace-iac/terrace/internal/environ"
	"github.com/terrace-iac/terrace/internal/fleet/enabled"
	"github.com/terrace-iac/terrace/internal/install/files"
)

// RefactorEnabled rewrites counts that are switches in the modules in and below the paths, or with
// none, in the whole fleet. Without write it only says what it would do.
func (f *Fleet) RefactorEnabled(ctx context.Context, paths []string, write bool) ([]enabled.Block, error) {
	var tops []string
	for _, path := range paths {
		if tops = append(tops, environ.Resolve(f.dir, path)); !files.IsDir(tops[len(tops)-1]) {
			return nil, fmt.Errorf("%s is not a folder", path)
		}
	}
	dirs, callers := f.names(f.dir), []string(nil)
	if len(tops) > 0 {
		dirs, callers = f.names(tops...), dirs
	}
	laid, byModule := map[string][]string{}, f.unitFiles(ctx)
	for _, name := range dirs {
		laid[name] = byModule[resolved(environ.Resolve(f.dir, name))]
	}
	return enabled.Refactor(f.dir, dirs, callers, laid, write), nil
}

// unitFiles lists, by a module's folder, the files from which units may add code to it.
func (f *Fleet) unitFiles(ctx context.Context) map[string][]string {
	found := map[string][]string{}
	for _, r := range f.find(ctx, nil) {
		if r.unit == "" {
			continue
		}
		module, paths := resolved(r.dir), append([]string{r.unit}, r.includes...)
		if len(r.calls) > 0 && r.calls[0].address == "" && r.calls[0].local != module {
			module, paths = r.calls[0].local, append(paths, moduleFiles(r.dir)...)
		}
		for _, path := range paths {
			found[module] = append(found[module], f.name(path))
		}
	}
	return found
}

func (f *Fleet) names(tops ...string) (names []string) {
	for _, top := range tops {
		for _, dir := range walk(top) {
			names = append(names, f.name(dir))
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func moduleFiles(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if !e.IsDir() && config.IsModuleFile(e.Name()) {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	return paths
}

func hasModule(dir string) bool { return moduleFiles(dir) != nil }
