package transfer

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"

	"github.com/ringlane/ringlane/internal/side"
	"github.com/ringlane/ringlane/internal/units"
	"github.com/ringlane/ringlane/transport"
)

// The limits. A call that exceeds one fails at once, and changes nothing.
const (
	// MaxRegionSize is the size of the largest region, 1 TiB.
	MaxRegionSize int64 = 1 << 40
	// MaxRanges is the most ranges in one batch.
	MaxRanges = 1 << 16
	// MaxBatches is the most batches that [Peer.StartRead] and [Peer.StartWrite]
	// may have in flight to one peer.
	MaxBatches = 4096
	// MaxNotice is the size of the longest notice.
	MaxNotice = 4096
)

// Errors to test for with [errors.Is]. The peer stays usable after each of them.
var (
	// ErrOutOfRange means that a range does not lie within its region.
	ErrOutOfRange = errors.New("range out of bounds")
	// ErrAccess means that the region does not allow the operation.
	ErrAccess = errors.New("access denied")
	// ErrStaleHandle means that the peer has no region for the handle.
	ErrStaleHandle = errors.New("stale handle (its region has been closed, or belongs to another engine; get a new handle)")
	// ErrDamagedHandle means that the bytes are not what [Region.Handle] returned.
	ErrDamagedHandle = errors.New("damaged handle (pass all the bytes that Region.Handle returned, unchanged)")
	// ErrRegionClosed means that the local region has been closed.
	ErrRegionClosed = errors.New("the local region is closed")
	// ErrBusy means that [MaxBatches] batches are in flight.
	ErrBusy = errors.New("too many batches in flight (wait for one of them)")
)

func invalid(cause, fix string, args ...any) error {
	return fmt.Errorf("%s: %w (%s)", fmt.Sprintf(cause, args...), syscall.EINVAL, fix)
}

func opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("transfer: %s: %w", op, err)
}

// Config holds an engine's settings. The zero value gives the defaults.
type Config struct {
	// Devices names the RDMA devices to use, such as "mlx5_0". By default the
	// engine uses the device that the connection runs on, and every other that
	// has an address in the same subnet as one of the peer's devices. Devices
	// named here are also paired with the peer's across routers.
	Devices []string

	// TrustPeers registers a region with each card once for all peers. By default
	// it is registered for each peer that uses it, and counts against the
	// locked-memory limit each time. With TrustPeers, a hostile peer on rdma can
	// guess its way into any region that another peer has used.
	TrustPeers bool

	// Wait is how a call waits for a card, as in [transport.Options].
	Wait transport.WaitMode
}

// An Engine owns regions, and serves them to its peers. Most programs need one.
type Engine struct {
	config Config
	// local holds the rails on which this end posts. Peers can reach nothing in it.
	local side.Domain
	// trusted holds the rails on which peers post, with TrustPeers.
	trusted side.Domain

	mu      sync.RWMutex
	closed  bool
	regions map[token]*Region
	peers   map[*Peer]struct{}
}

// NewEngine returns an engine with no regions or peers. A nil config gives the
// defaults. Devices are opened only when a peer needs them.
func NewEngine(config *Config) (*Engine, error) {
	e := &Engine{regions: map[token]*Region{}, peers: map[*Peer]struct{}{}}
	if config != nil {
		e.config = *config
		e.config.Devices = nil
		for _, names := range config.Devices {
			e.config.Devices = append(e.config.Devices, units.Fields(names)...)
		}
	}
	if e.config.Wait > transport.WaitSleep {
		return nil, opError("new engine", invalid("wait mode %d", "use WaitAdaptive, WaitBusy or WaitSleep", e.config.Wait))
	}
	return e, nil
}

// Close closes the engine's peers and regions. Closing again returns an error
// that matches [net.ErrClosed].
func (e *Engine) Close() error {
	e.mu.Lock()
	wasClosed := e.closed
	e.closed = true
	regions := slices.Collect(maps.Values(e.regions))
	e.mu.Unlock()
	if wasClosed {
		return opError("close", errEngineClosed)
	}
	var closing sync.WaitGroup
	for _, p := range e.allPeers() {
		closing.Go(func() { _ = p.Close() }) // its user may have closed it meanwhile
	}
	closing.Wait()
	for _, r := range regions {
		_ = r.Close() // likewise
	}
	e.local.Close()
	e.trusted.Close()
	return nil
}

var errEngineClosed = fmt.Errorf("the engine is closed: %w", net.ErrClosed)

func (e *Engine) allPeers() []*Peer {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return slices.Collect(maps.Keys(e.peers))
}

func (e *Engine) region(t token) *Region {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.regions[t]
}
