package provider

import (
	"testing"

	"github.com/terrace-iac/terrace/internal/addr"
	"github.com/terrace-iac/terrace/internal/environ"
)

func TestOnlyASmallProviderInACrowdGetsOneThread(t *testing.T) {
	const crowd = 1 << 20
	for _, c := range []struct {
		name, given, want string
		processes         int64
	}{{"null", "", "1", crowd}, {"null", "", "", 1}, {"null", "8", "8", crowd}, {"aws", "", "", crowd}} {
		pkg := Package{Addr: addr.ImpliedProvider(c.name), Version: "3.0.0", Hash: "h1:"}
		if got := withThreadSetting(environ.Env{"GOMAXPROCS": c.given}, pkg, c.processes)["GOMAXPROCS"]; got != c.want {
			t.Errorf("%+v: got %q", c, got)
		}
	}
}
