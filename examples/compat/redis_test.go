//go:build linux

package compat

import (
	"context"
	"net"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

// startRedis returns the address of a new redis-server.
func startRedis(t *testing.T) string {
	program := proctest.NeedTool(t, "redis-server", "redis-server")
	// No other test uses this loopback address, so the port stays free.
	const host = "127.0.63.79"
	l, err := net.Listen("tcp", host+":0")
	must(t, err)
	must(t, l.Close())
	port := strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
	proctest.Start(t, proctest.Command(program, "--bind", host, "--port", port, "--dir", t.TempDir(), "--save", "")).Expect("Ready to accept connections")
	return l.Addr().String()
}

// onEachRedis runs a test against redis-server, and against miniredis, which serves on the stack itself.
// Miniredis also writes each reply before it reads on, so it depends on the connection's buffers.
func onEachRedis(t *testing.T, test func(*testing.T, *redisRig)) {
	t.Run("redis-server", func(t *testing.T) {
		server := startRedis(t)
		admin := redis.NewClient(&redis.Options{Addr: server, DialTimeout: timeout, ReadTimeout: timeout})
		defer admin.Close()
		onEachRoute(t, server, func(t *testing.T, s stack, address string) {
			must(t, admin.FlushAll(t.Context()).Err())
			r := newRedisRig(t, s, address)
			r.dropClients = func() { must(t, admin.ClientKillByFilter(t.Context(), "TYPE", "normal").Err()) }
			test(t, r)
		})
	})
	t.Run("miniredis", func(t *testing.T) {
		onEachStack(t, func(t *testing.T, s stack) {
			server, accepted := miniredis.RunT(t).Server(), new(connList)
			r := newRedisRig(t, s, s.serve(t, func(c net.Conn) {
				accepted.add(c)
				server.ServeConn(c)
			}))
			r.dropClients = func() {
				for _, c := range accepted.all() {
					must(t, c.Close())
				}
			}
			test(t, r)
		})
	})
}

type connList struct {
	mu    sync.Mutex
	conns []net.Conn
}

func (l *connList) add(c net.Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns = append(l.conns, c)
}

func (l *connList) all() []net.Conn {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.conns
}

// A redisRig is a client that never retries, so that it hides no failure.
type redisRig struct {
	*redis.Client
	dialed      connList
	dropClients func() // makes the server close the client's connections
}

func newRedisRig(t *testing.T, s stack, address string) *redisRig {
	r := new(redisRig)
	r.Client = redis.NewClient(&redis.Options{
		Addr: address,
		Dialer: func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := s.DialContext(ctx, network, address)
			if err == nil {
				r.dialed.add(c)
			}
			return c, err
		},
		PoolSize: 20, MaxRetries: -1, DialTimeout: timeout, ReadTimeout: timeout, WriteTimeout: timeout,
	})
	t.Cleanup(func() { r.Close() })
	return r
}

// fillPool leaves 20 idle connections in the pool.
func (r *redisRig) fillPool(t *testing.T) {
	for range 20 {
		c := r.Conn()
		defer c.Close()
		must(t, c.Ping(t.Context()).Err())
	}
	if idle := r.PoolStats().IdleConns; idle != 0 {
		t.Fatalf("%d connections are idle while all are held", idle)
	}
}

func (r *redisRig) tenCommands(t *testing.T) {
	for i := range int64(10) {
		if n, err := r.Incr(t.Context(), "counter").Result(); n != i+1 || err != nil {
			t.Fatalf("command %d gave %d, %v", i+1, n, err)
		}
	}
}

// readable reports whether a read would return at once, as a pool finds out.
func readable(t *testing.T, c net.Conn) (ready bool) {
	conn, ok := c.(syscall.Conn)
	if !ok {
		t.Fatalf("%T is not a syscall.Conn, so a pool cannot check it", c)
	}
	raw, err := conn.SyscallConn()
	must(t, err)
	must(t, raw.Read(func(fd uintptr) bool {
		_, _, err := syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK|syscall.MSG_DONTWAIT)
		ready = err != syscall.EAGAIN
		return true
	}))
	return ready
}

func TestRedisPoolKeepsHealthyConnections(t *testing.T) {
	onEachRedis(t, func(t *testing.T, r *redisRig) {
		r.fillPool(t)
		r.tenCommands(t)
		if dialed := r.dialed.all(); len(dialed) != 20 {
			t.Errorf("the pool dialed %d connections, want 20", len(dialed))
		}
	})
}

func TestRedisPoolDropsDeadConnections(t *testing.T) {
	onEachRedis(t, func(t *testing.T, r *redisRig) {
		r.fillPool(t)
		r.dropClients()
		for _, c := range r.dialed.all() {
			eventually(t, "the server's close arrives", func() bool { return readable(t, c) })
		}
		r.tenCommands(t)
	})
}

// The client writes 3 MiB of commands before it reads any of the 3 MiB of replies.
func TestRedisDeepPipeline(t *testing.T) {
	onEachRedis(t, func(t *testing.T, r *redisRig) {
		const pairs, size = 3000, 1024
		ctx, values := testContext(t), string(randomBytes(pairs*size))
		pipeline := r.Pipeline()
		var gets []*redis.StringCmd
		for i := range pairs {
			pipeline.Set(ctx, strconv.Itoa(i), values[i*size:][:size], 0)
			gets = append(gets, pipeline.Get(ctx, strconv.Itoa(i)))
		}
		_, err := pipeline.Exec(ctx)
		must(t, err)
		for i, get := range gets {
			if get.Val() != values[i*size:][:size] {
				t.Fatalf("GET %d returned the wrong value", i)
			}
		}
	})
}
