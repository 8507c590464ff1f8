package edit

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestWritesAllOrNothing(t *testing.T) {
	good := Edit{4, 5, "3"}
	for _, c := range []struct {
		meanwhile string
		edits     []Edit
		want      string
	}{
		{"a = 1\nb = 2\n", []Edit{good, {10, 11, "{"}}, "would not parse"},
		{"a = 1\nb = 2\n", []Edit{good, {4, 5, "4"}}, "overlap"},
		{"a = 1\nb = 9\n", []Edit{good}, "has changed"},
	} {
		f := File{filepath.Join(t.TempDir(), "main.tf"), []byte("a = 1\nb = 2\n")}
		if err := os.WriteFile(f.Path, []byte(c.meanwhile), 0o644); err != nil {
			t.Fatal(err)
		}
		err := f.Write(c.edits)
		if got, _ := os.ReadFile(f.Path); err == nil || !strings.Contains(err.Error(), c.want) || string(got) != c.meanwhile {
			t.Errorf("got %v and %q, want %q and no change", err, got, c.want)
		}
	}
}
