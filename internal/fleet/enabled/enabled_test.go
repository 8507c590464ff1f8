package enabled

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/terrace-iac/terrace/internal/testing/registry"
)

func TestKeepsLayout(t *testing.T) {
	for _, c := range []struct{ before, after string }{
		{
			"\uFEFF# é\r\ndata \"a\" \"b\" {\r\n\tcount = (x ? 1 : 0)\r\n}\r\nlocals { y = data.a.b[0].id }",
			"\uFEFF# é\r\ndata \"a\" \"b\" {\r\n\tlifecycle {\r\n\t\tenabled = x\r\n\t}\r\n}\r\nlocals { y = data.a.b.id }",
		},
		{
			"resource \"a\" \"b\" {\r\n  count = x ? 1 : 0\r\n  lifecycle { # why\r\n  }\r\n}\r\n",
			"resource \"a\" \"b\" {\r\n  lifecycle { # why\r\n    enabled = x\r\n  }\r\n}\r\n",
		},
		{
			"resource \"a\" \"b\" {\n  count = x ? 1 : 0 # why\n  lifecycle {}\n}\n",
			"resource \"a\" \"b\" {\n  # why\n  lifecycle {\n    enabled = x\n  }\n}\n",
		},
		{
			"resource \"a\" \"b\" {\n  count = (x &&\n    y ? 1 : 0)\n}\nimport { to = a.b[0] }\n",
			"resource \"a\" \"b\" {\n  lifecycle {\n    enabled = (x &&\n    y)\n  }\n}\nimport { to = a.b }\n",
		},
		{
			"data \"a\" \"b\" { count = x ? 1 : 0 }\nlocals { y = [for data in z : data.a.b[0]] }",
			"data \"a\" \"b\" {\n  lifecycle {\n    enabled = x\n  }\n}\nlocals { y = [for data in z : data.a.b[0]] }",
		},
		{
			"resource \"a\" \"b\" {count = x ? 1 : 0}\n",
			"resource \"a\" \"b\" {\n  lifecycle {\n    enabled = x\n  }\n}\n",
		},
	} {
		dir := t.TempDir()
		registry.Files{"main.tf": c.before}.Write(t, dir)
		blocks := Refactor(dir, []string{"."}, nil, nil, true)
		if got, _ := os.ReadFile(filepath.Join(dir, "main.tf")); string(got) != c.after {
			t.Errorf("%+v\ngot  %q\nwant %q", blocks, got, c.after)
		}
	}
}

func TestLeavesAlone(t *testing.T) {
	const block = "resource \"a\" \"b\" { count = x ? 1 : 0 }\n"
	for _, c := range []struct{ file, text, reason string }{
		{"m/use.tf", `locals { y = a.b[*].id }`, "used as a list"},
		{"m/use.tf", `locals { y = a.b[local.i].id }`, "used as a list"},
		{"m/use.tf", `locals { y = a.b[1] }`, "used as a list"},
		{"m/use.tf", `locals { y = resource.a.b }`, "used as a list"},
		{"m/use.tf", `locals { y = { (a.b) = 1 } }`, "used as a list"},
		{"m/use.tf", `resource "c" "d" { depends_on = [for x in a.b : x] }`, "used as a list"},
		{"m/use.tf", `locals { y = try(a.b[0], "none") }`, "try or can"},
		{"m/use.tf", "moved {\nfrom = a.b\nto = a.b[0]\n}", "moved or removed"},
		{"m/use.tf.json", `{"locals": {"y": "${a.b[0].id}"}}`, "JSON"},
		{"m/x_override.tf", `resource "a" "b" { count = 2 }`, "override"},
		{"m/tests/x.tftest.hcl", "run \"r\" {\nassert { condition = a.b[0].id == 1 }\n}", "test"},
		{"unit/moved.tf", "moved {\nfrom = c.d\nto = a.b[0]\n}", "unit's"},
		{"main.tf", "import {\nto = module.m[each.key].a.b[0]\n}", "a caller's"},
		{"main.tf", "moved {\nfrom = c.d\nto = module.m.a.b[0]\n}", "a caller's"},
	} {
		dir := t.TempDir()
		registry.Files{"m/main.tf": block, c.file: c.text}.Write(t, dir)
		blocks := Refactor(dir, []string{"m"}, []string{"."}, map[string][]string{"m": {"unit/moved.tf"}}, true)
		got, _ := os.ReadFile(filepath.Join(dir, "m", "main.tf"))
		if len(blocks) != 1 || !strings.Contains(blocks[0].Reason, c.reason) || string(got) != block {
			t.Errorf("%s: got %+v, want it left for %q", c.text, blocks, c.reason)
		}
	}
}
