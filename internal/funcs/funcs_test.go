package funcs_test

import (
	"crypto/rand"
	"crypto/rsa"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/zclconf/go-cty/cty"
	"golang.org/x/crypto/ssh"

	"github.com/terrace-iac/terrace/internal/environ"
	"github.com/terrace-iac/terrace/internal/funcs"
	"github.com/terrace-iac/terrace/internal/limit"
	"github.com/terrace-iac/terrace/internal/testing/lab"
)

func expectString(t *testing.T, o funcs.Options, expr, want string) {
	t.Helper()
	if got, diags := evaluate(t, o, expr); diags.HasErrors() || !got.RawEquals(cty.StringVal(want)) {
		t.Errorf("%s = %#v, %v; want %q", expr, got, diags, want)
	}
}

func TestEveryFunctionOfThePeers(t *testing.T) {
	table := funcs.Table(planning())
	for _, peer := range []string{"tofu", "terraform"} {
		cmd := exec.Command(lab.Need(t).Tool(peer), "metadata", "functions", "-json")
		cmd.Env = lab.Env(t)
		var listed struct {
			Functions map[string]struct{ Parameters []struct{} } `json:"function_signatures"`
		}
		if err := json.Unmarshal(must(cmd.Output()), &listed); err != nil || len(listed.Functions) == 0 {
			t.Fatalf("%s listed no functions: %v", peer, err)
		}
		for name, signature := range listed.Functions {
			if f, ok := table[name]; !ok || len(f.Params()) != len(signature.Parameters) {
				t.Errorf("%s of %s is missing, or has other parameters", name, peer)
			}
		}
	}
}

func TestApplying(t *testing.T) {
	moment := time.Date(2024, 3, 5, 1, 2, 3, 0, time.FixedZone("", 3600))
	o := funcs.Options{Now: func() time.Time { return moment }, UUID: func() string { return "id" }, PlanTime: moment.Add(-time.Hour)}
	expectString(t, o, `"${timestamp()} ${plantimestamp()} ${core::uuid()}"`, "2024-03-05T00:02:03Z 2024-03-04T23:02:03Z id")
	expectString(t, o, `substr(bcrypt("a", 4), 0, 7)`, "$2a$04$")
}

func TestPathsStartFromTheRun(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "odd [name] {é}")
	if err := os.CopyFS(dir, os.DirFS("testdata/files")); err != nil {
		t.Fatal(err)
	}
	o := funcs.Options{Dir: dir, Env: environ.Env{"HOME": filepath.Join(dir, "d")}}
	expectString(t, o, `file("~/a.txt")`, "A\n")
	expectString(t, o, `abspath("d/..")`, filepath.ToSlash(dir))
	expectString(t, o, `join(" ", fileset("d/sub", "../**/*.txt"))`, "../a.txt c.txt")
	o.Dir = filepath.Join(dir, "d", "sub")
	expectString(t, o, `join(" ", fileset("..", "*.txt"))`, "a.txt")
}

func TestRSADecrypt(t *testing.T) {
	key := must(rsa.GenerateKey(rand.Reader, 1024))
	sealed := must(rsa.EncryptPKCS1v15(rand.Reader, &key.PublicKey, []byte("plain"))) //nolint:staticcheck // The function's own padding.
	expr := fmt.Sprintf("rsadecrypt(%q, %q)", base64.StdEncoding.EncodeToString(sealed), pem.EncodeToMemory(must(ssh.MarshalPrivateKey(key, ""))))
	expectString(t, planning(), expr, "plain")
}

func TestTypeIsOnlyForTheConsole(t *testing.T) {
	v, _ := evaluate(t, funcs.Options{Console: true}, "type(ul)")
	if got, ok := funcs.AsType(v); !ok || !got.Equals(cty.List(cty.String)) || !v.HasMark(funcs.TypeMark) {
		t.Errorf("got %#v", v)
	}
	if _, diags := evaluate(t, planning(), "type(ul)"); !diags.HasErrors() {
		t.Error("type works outside the console")
	}
}

func TestErrors(t *testing.T) {
	o := planning()
	for expr, want := range map[string]string{
		`indent(1e12, "a\nb")`:                                         "limit of 256 MiB",
		`format("%99999999999s", "a")`:                                 "at most 1000000",
		`formatlist("%.99999999999f", [1])`:                            "at most 1000000",
		`setproduct(range(1000), range(1000), range(1000))`:            "the limit is 1000000",
		`replace(format("%99999s", ""), " ", format("%99999s", ""))`:   "limit of 256 MiB",
		`replace(format("%99999s", ""), "/ /", format("%99999s", ""))`: "limit of 256 MiB",
		`range(2000)`: "1024",
		`jsondecode(replace(format("%10001s", ""), " ", "["))`:  "limit of 10000",
		`yamldecode(replace(format("%10001s", ""), " ", "- "))`: "limit of 10000",
		`yamldecode(replace(format("%10001s", ""), " ", "["))`:  "limit of 10000",
		`transpose(sensitive({ key = 1 }))`:                     "not shown",
		`templatefile("loop.tftpl", {})`:                        "more than 1024 levels deep",
		`templatefile("hi.tftpl", { b = s })`:                   `does not contain key "a", referenced at hi.tftpl:1,6`,
		`templatestring("$${tonumber(a)}", { a = s })`:          "<template>:1,",
		`jsondecode(e)`:      "not shown",
		`regex("(${s}", "")`: "not shown",
		`file("none")`:       `no file exists at "none"`,
		`file("~/a")`:        "HOME is not set",
		`log(-1, 10)`:        "no result",
	} {
		if _, diags := evaluate(t, o, expr); !strings.Contains(diags.Error(), want) || len(diags.Error()) > 400 {
			t.Errorf("%s: got %v, want %q", expr, diags, want)
		}
	}
	o.Env = environ.Env{"TF_TEMPLATE_RECURSION_DEPTH": "2"}
	expectString(t, o, `"${templatefile("down.tftpl", { n = 2 })} ${can(templatefile("down.tftpl", { n = 3 }))}"`, "2,1,0 false")
}

func TestKinds(t *testing.T) {
	for name, want := range map[string][2]bool{
		"core::uuid": {true, false}, "uuidv5": {}, "plantimestamp": {}, "core::fileset": {false, true}, "templatestring": {false, true},
	} {
		if got := [2]bool{funcs.Impure(name), funcs.ReadsFiles(name)}; got != want {
			t.Errorf("%s: impure and reads files = %v", name, got)
		}
	}
}

func TestHugeNumbers(t *testing.T) {
	const long = `replace(format("%10001s", ""), " ", "7")`
	for _, expr := range []string{
		`yamldecode("a: [1e99999999]")`, `yamldecode("-1.5E-99999999: key")`, `yamldecode("!!float 1e99999999")`, `yamldecode(` + long + `)`,
		`abs("1e99999999")`, `ceil("1e-99999999")`, `max(1, "1e99999999")`, `pow("1e99999999", 1)`, `cidrhost("::/0", "1e99999999")`,
		`sum([1, "1e99999999"])`, `tonumber("1e99999999")`, `tonumber(` + long + `)`, `parseint(` + long + `, 16)`,
		`format("%s%%%d", "a", "1e99999999")`, `formatlist("%[2]f", 1, ["1e99999999"])`,
		`convert({ a = [["1e99999999"]] }, object({ a = set(tuple([number])) }))`, `convert({}, object({ a = optional(number, "1e99999999") }))`,
	} {
		if _, diags := evaluate(t, planning(), expr); !strings.Contains(diags.Error(), "at most 4 digits") {
			t.Errorf("%s: got %v", expr, diags)
		}
	}
	// A short commit id can read as such a number.
	for _, expr := range []string{
		`yamldecode("a: '12e34567' # 1e99999").a`, `trimprefix(yamldecode("at 12e34567"), "at ")`, `format("%s%.0d", "12e34567", 0)`,
		`convert({ a = "12e34567", b = "1" }, object({ a = string, b = number })).a`,
	} {
		expectString(t, planning(), "substr("+expr+", 0, 8)", "12e34567")
	}
}

func TestReadingIsLimited(t *testing.T) {
	o := funcs.Options{Dir: t.TempDir()}
	big := must(os.Create(filepath.Join(o.Dir, "big")))
	if err := errors.Join(big.Truncate(int64(limit.Result)+1), big.Close()); err != nil {
		t.Fatal(err)
	}
	for _, expr := range []string{`file("big")`, `filebase64("big")`, `templatefile("big", {})`} {
		if _, diags := evaluate(t, o, expr); !strings.Contains(diags.Error(), "limit of 256 MiB") {
			t.Errorf("%s: got %v", expr, diags)
		}
	}
}
