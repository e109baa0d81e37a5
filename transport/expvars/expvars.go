// Package expvars publishes the counters of package transport through
// [expvar], as the variable "ringlane". Import it for that effect:
//
//	import _ "github.com/ringlane/ringlane/transport/expvars"
//
// The value is [transport.ProcessStats], taken afresh at each read. This is a
// package of its own because importing expvar adds /debug/vars, with the
// process's command line, to [net/http.DefaultServeMux].
package expvars

import (
	"expvar"

	"github.com/ringlane/ringlane/transport"
)

// Name is the name of the published variable.
const Name = "ringlane"

func init() {
	expvar.Publish(Name, expvar.Func(func() any { return transport.ProcessStats() }))
}
