package transport

import (
	"encoding/json"
	"io"
	"sync"
	"time"

	"github.com/ringlane/ringlane/internal/inspect"
	"github.com/ringlane/ringlane/internal/shared"
	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/transport/internal/connect"
)

// ConnInfo describes an open connection at one moment.
type ConnInfo struct {
	Local  string    `json:"local"`
	Remote string    `json:"remote"`
	Dialed bool      `json:"dialed"` // false if this end accepted it
	Opened time.Time `json:"opened"`
	Route  Route     `json:"route"`
	Stats  Stats     `json:"stats"`
	// Fallbacks says why it is not on each faster link, as [Conn.Fallbacks] does.
	Fallbacks []FallbackInfo `json:"fallbacks,omitzero"`
}

// FallbackInfo is a [LinkError] as text.
type FallbackInfo struct {
	Link   Link   `json:"link"`
	Reason Reason `json:"reason"`
	Error  string `json:"error"`
}

// Connections lists the process's open stream connections, oldest first. It never
// waits for one. Package connlist serves the same list over HTTP, and the command
// "doctor -pid" reads it from outside the process.
func Connections() []ConnInfo {
	open := connect.Open()
	list := make([]ConnInfo, len(open))
	for i, c := range open {
		list[i] = ConnInfo{Local: c.Local.String(), Remote: c.Remote.String(), Dialed: c.Dialed, Opened: c.Opened, Route: routeOf(c), Stats: connStats(c)}
		for _, e := range linkErrors(c.Explain()) {
			list[i].Fallbacks = append(list[i].Fallbacks, FallbackInfo{Link: e.Link, Reason: e.Reason, Error: e.Err.Error()})
		}
	}
	return list
}

var inspector = shared.Resource[io.Closer]{Open: func() (io.Closer, error) {
	return inspect.Serve(func(w io.Writer) error { return json.NewEncoder(w).Encode(Connections()) })
}}

var mayInspect = sync.OnceValue(func() bool {
	may := true
	return units.Env(&may, "RINGLANE_INSPECT", units.ParseBool) == nil && may
})

// keepInspectable lets "doctor -pid" reach the process until release, which may be nil, is called.
func keepInspectable() (release func()) {
	if !mayInspect() {
		return nil
	}
	if _, err := inspector.Acquire(); err != nil {
		return nil // a connection must not fail for want of it
	}
	return releaseInspector
}

func releaseInspector() { inspector.Release() }
