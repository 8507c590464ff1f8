package install_test

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/terrace-iac/terrace/internal/testing/registry"
)

// endless writes until its client leaves.
func endless(w http.ResponseWriter, _ *http.Request) {
	for chunk := []byte(strings.Repeat(" ", 1<<20)); ; {
		if _, err := w.Write(chunk); err != nil {
			return
		}
	}
}

// boasts announces 5 GB, and sends none of it.
func boasts(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Length", "5000000000")
	_ = http.NewResponseController(w).Flush()
	<-r.Context().Done()
}

func TestOversizedAnswersAreRefusedAtTheFirstTry(t *testing.T) {
	r := newRoot(t)
	r.env["TF_PROVIDER_DOWNLOAD_RETRY"] = "2"
	refused := func(path string, handler http.HandlerFunc, limit string) {
		t.Helper()
		r.server.Handle(path, handler)
		r.fails(r.init(), "larger than the limit of "+limit)
		equal(r, len(r.server.Requests(path)), 1)
		r.leftNothing()
	}
	r.call("acme/app/any")
	refused("/v1/modules/acme/app/any/versions", endless, "64 MiB")
	r.call(r.server.URL + "/m.zip")
	refused("/m.zip", boasts, "4096 MiB")
	r.require("acme/thing", ">= 1")
	refused("/v1/providers/acme/thing/versions", boasts, "64 MiB")
	r.cli(fmt.Sprintf("provider_installation {\nnetwork_mirror { url = %q }\n}", r.server.MirrorURL()))
	refused("/mirror/registry.opentofu.org/acme/thing/index.json", boasts, "64 MiB")
}

func TestTenRedirectsAndTenHopsAreTheMost(t *testing.T) {
	r := newRoot(t)
	r.server.Put("/redirect0.zip", registry.Zip(t, files{"main.tf": ""}))
	for i := 1; i <= 11; i++ {
		r.server.Handle(fmt.Sprintf("/redirect%d.zip", i), http.RedirectHandler(fmt.Sprintf("/redirect%d.zip", i-1), http.StatusFound).ServeHTTP)
		next := "/hop" + strconv.Itoa(i-1)
		if i == 1 {
			next = "/redirect0.zip"
		}
		r.server.Handle("/hop"+strconv.Itoa(i), func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("X-Terraform-Get", next) })
	}
	for _, form := range []string{"/redirect%d.zip", "/hop%d"} {
		r.call(r.server.URL + fmt.Sprintf(form, 10))
		r.ok(r.init())
		r.call(r.server.URL + fmt.Sprintf(form, 11))
		r.fails(r.init(), "limit of 10 times")
	}
}

func TestTenLevelsOfSubmodulesAreTheMost(t *testing.T) {
	r := newRoot(t)
	repo := r.server.AddRepo("nest")
	commits := []string{repo.Commit(files{"main.tf": "", "edition": "innermost"})}
	repo.Commit(files{".gitmodules": "[submodule \"in\"]\npath = in\nurl = ../nest.git\n"})
	for i := range 11 { // each commit has the one before as its submodule
		repo.Git("update-index", "--add", "--cacheinfo", "160000,"+commits[i]+",in")
		repo.Git("commit", "--quiet", "--message=Nest")
		commits = append(commits, repo.Git("rev-parse", "HEAD"))
	}
	r.call("git::" + repo.URL + "?ref=" + commits[10])
	r.ok(r.init())
	equal(r, r.moduleFile("m0", strings.Repeat("in/", 10)+"edition"), "innermost")
	r.call("git::" + repo.URL + "?ref=" + commits[11])
	r.fails(r.init(), "deeper than the limit of 10")
}
