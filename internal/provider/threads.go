package provider

import (
	"runtime"
	"sync/atomic"

	"github.com/terrace-iac/terrace/internal/environ"
)

// liveProcesses counts the processes of all runs, since they all share the cores.
var liveProcesses atomic.Int64

// withThreadSetting gives one thread to a small provider that starts when there are more processes than
// cores, as in a stack. More would only spin, and slow its start. A larger provider may outlast the crowd.
func withThreadSetting(env environ.Env, p Package, processes int64) environ.Env {
	if env["GOMAXPROCS"] != "" || !sweepable(p) || processes <= int64(runtime.GOMAXPROCS(0)) {
		return env
	}
	return env.With(map[string]string{"GOMAXPROCS": "1"})
}
