package funcs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/bmatcuk/doublestar/v4"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/function"

	"github.com/terrace-iac/terrace/internal/diag"
	"github.com/terrace-iac/terrace/internal/environ"
	"github.com/terrace-iac/terrace/internal/limit"
)

// folder is where a run's paths start from.
type folder struct{ dir, home string }

func (f folder) functions() table {
	group := table{
		"abspath":    fromString("path", func(path string) (string, error) { return filepath.ToSlash(environ.Resolve(f.dir, path)), nil }),
		"file":       fromString("path", f.text),
		"filebase64": fromString("path", func(path string) (string, error) { return f.read(path, readBase64) }),
		"fileexists": define(cty.Bool, f.exists, str("path")),
		"fileset":    define(cty.Set(cty.String), f.glob, str("path"), str("pattern")),
		"pathexpand": fromString("path", f.expand),
	}
	for _, d := range digests {
		group["file"+d.name] = fromString("path", func(path string) (string, error) { return f.read(path, d.of) })
	}
	return group
}

// expand replaces a leading ~ with the home directory.
func (f folder) expand(path string) (string, error) {
	rest, ok := strings.CutPrefix(path, "~")
	switch {
	case !ok:
		return path, nil
	case rest != "" && rest[0] != '/' && rest[0] != '\\':
		return "", errors.New("cannot expand another user's home directory")
	case f.home == "":
		return "", errors.New("cannot expand ~, because HOME is not set")
	}
	return filepath.Join(f.home, rest), nil
}

// locate gives the name to open for a path in the configuration.
func (f folder) locate(path string) (string, error) {
	path, err := f.expand(path)
	return f.onDisk(path), err
}

// onDisk leaves a leading .. for the system to resolve, since the folder may be reached through a link.
func (f folder) onDisk(path string) string {
	if path = filepath.Clean(path); filepath.IsAbs(path) {
		return path
	}
	return f.dir + string(filepath.Separator) + path
}

func (f folder) read(path string, consume func(io.Reader) (string, error)) (string, error) {
	name, err := f.locate(path)
	if err != nil {
		return "", err
	}
	file, err := os.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("no file exists at %q; if a resource in this configuration creates it, use an attribute of that resource instead", path)
	} else if err != nil {
		return "", readError(path, err)
	}
	defer file.Close()
	result, err := consume(file)
	if err != nil {
		return "", readError(path, err)
	}
	return result, nil
}

// readError names the file as the configuration does.
func readError(path string, err error) error {
	return fmt.Errorf("cannot read %q: %w", path, diag.WithoutPath(err))
}

func (f folder) text(path string) (string, error) {
	return f.read(path, func(r io.Reader) (string, error) {
		data, err := limit.Result.ReadAll(r)
		if !utf8.Valid(data) {
			return "", errors.New("its contents are not valid UTF-8; use filebase64 to get them encoded, or filesha256 for a digest")
		}
		return string(data), err
	})
}

func readBase64(r io.Reader) (string, error) {
	data, err := limit.Result.ReadAll(r)
	return toBase64(data), err
}

func (f folder) exists(args []cty.Value) (cty.Value, error) {
	path := args[0].AsString()
	name, err := f.locate(path)
	if err != nil {
		return cty.NilVal, function.NewArgError(0, err)
	}
	switch info, err := os.Stat(name); {
	case errors.Is(err, fs.ErrNotExist):
		return cty.False, nil
	case err != nil:
		return cty.NilVal, function.NewArgError(0, readError(path, err))
	case info.IsDir():
		return cty.NilVal, function.NewArgErrorf(0, "%q is a directory, not a file", path)
	case !info.Mode().IsRegular():
		return cty.NilVal, function.NewArgErrorf(0, "%q is not a regular file", path)
	}
	return cty.True, nil
}

func (f folder) glob(args []cty.Value) (cty.Value, error) {
	// The path may hold wildcards too, but the run's folder is always literal.
	root := filepath.Clean(args[0].AsString())
	base, pattern := doublestar.SplitPattern(filepath.ToSlash(filepath.Join(root, args[1].AsString())))
	matches, err := doublestar.Glob(os.DirFS(f.onDisk(base)), pattern)
	if err != nil {
		return cty.NilVal, function.NewArgErrorf(1, "cannot match %q: %s", args[1].AsString(), err)
	}
	var names []cty.Value
	for _, match := range matches {
		path := filepath.Join(base, match)
		info, err := os.Stat(f.onDisk(path))
		if err != nil {
			return cty.NilVal, readError(path, err)
		}
		if !info.Mode().IsRegular() {
			continue
		}
		name, err := filepath.Rel(root, path)
		if err != nil {
			return cty.NilVal, err
		}
		names = append(names, cty.StringVal(filepath.ToSlash(name)))
	}
	if len(names) == 0 {
		return cty.SetValEmpty(cty.String), nil
	}
	return cty.SetVal(names), nil
}
