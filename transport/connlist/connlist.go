// Package connlist serves the list of a process's Ringlane connections over HTTP.
// It is apart from package transport so that the latter need not import net/http.
package connlist

import (
	"encoding/json"
	"net/http"

	"github.com/ringlane/ringlane/transport"
)

// Handler answers each request with [transport.Connections] as a JSON array. The
// list has the addresses of all peers, so serve it only where you would serve pprof.
func Handler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Cache-Control", "no-store")
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		_ = encoder.Encode(transport.Connections()) // the client has gone
	})
}
