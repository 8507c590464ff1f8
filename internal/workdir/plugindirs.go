package workdir

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/hashicorp/hcl/v2"

	"github.com/terrace-iac/terrace/internal/diag"
)

// inPluginDirs calls install with the -plugin-dir folders that are given, or else with those of the
// last init, which are kept in the peers' file. Folders that did not serve are not remembered.
func (w *Workdir) inPluginDirs(given []string, install func(dirs []string) hcl.Diagnostics) hcl.Diagnostics {
	path := filepath.Join(w.DataDir, "plugin_path")
	dirs := slices.DeleteFunc(slices.Clone(given), func(dir string) bool { return dir == "" })
	if len(given) == 0 {
		data, err := os.ReadFile(path)
		if err == nil {
			err = json.Unmarshal(data, &dirs)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return diag.Error(hcl.Range{}, "Cannot read the saved -plugin-dir", path+": "+diag.WithoutPath(err).Error()+". Give the flag again, or delete the file.")
		}
	}
	switch diags := install(dirs); {
	case diags.HasErrors() && len(given) == 0 && len(dirs) > 0:
		return diags.Extend(diag.Warning(hcl.Range{}, "An earlier -plugin-dir is in force",
			"Providers were looked for only in the folders that "+path+" lists. To look in the usual places, run: terrace init -plugin-dir="))
	case diags.HasErrors() || len(given) == 0:
		return diags
	case len(dirs) == 0:
		return diags.Extend(diag.FromError("Cannot forget the -plugin-dir", os.RemoveAll(path)))
	default:
		data, _ := json.MarshalIndent(dirs, "", "  ") // strings always encode
		return diags.Extend(diag.FromError("Cannot remember the -plugin-dir", errors.Join(os.MkdirAll(w.DataDir, 0o755), os.WriteFile(path, data, 0o644))))
	}
}
