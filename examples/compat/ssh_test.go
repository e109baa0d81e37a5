//go:build linux

package compat

import (
	"bytes"
	"crypto/ed25519"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"
)

// serveCat answers each session as "cat; exit 3" would.
func serveCat(c net.Conn, config *ssh.ServerConfig) error {
	_, channels, requests, err := ssh.NewServerConn(c, config)
	if err != nil {
		return err
	}
	go ssh.DiscardRequests(requests)
	for offered := range channels {
		channel, requests, err := offered.Accept()
		if err != nil {
			return err
		}
		if exec, ok := <-requests; !ok || exec.Reply(true, nil) != nil {
			return errors.New("the session ran no command")
		}
		if _, err := io.Copy(channel, channel); err != nil {
			return err
		}
		if _, err := channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{3})); err != nil {
			return err
		}
		channel.Close()
	}
	return nil
}

// Both ends of an SSH connection speak first. The session is long enough for several key exchanges.
func TestSSH(t *testing.T) {
	key, err := ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(randomBytes(ed25519.SeedSize)))
	must(t, err)
	rekey := ssh.Config{RekeyThreshold: 1 << 20}
	serverConfig := &ssh.ServerConfig{Config: rekey, NoClientAuth: true}
	serverConfig.AddHostKey(key)

	onEachStack(t, func(t *testing.T, s stack) {
		served := make(chan error, 1)
		address := s.serve(t, func(c net.Conn) { served <- serveCat(c, serverConfig) })
		c, err := s.Dial("tcp", address)
		must(t, err)
		must(t, c.SetDeadline(time.Now().Add(timeout)))
		conn, channels, requests, err := ssh.NewClientConn(c, address, &ssh.ClientConfig{Config: rekey, HostKeyCallback: ssh.FixedHostKey(key.PublicKey())})
		must(t, err)
		client := ssh.NewClient(conn, channels, requests)
		session, err := client.NewSession()
		must(t, err)

		sent := randomBytes(8 << 20)
		session.Stdin = bytes.NewReader(sent)
		got, err := session.Output("cat")
		if exit, ok := errors.AsType[*ssh.ExitError](err); !ok || exit.ExitStatus() != 3 {
			t.Errorf("the session ended with %v, want exit status 3", err)
		}
		if !bytes.Equal(got, sent) {
			t.Errorf("got %d bytes that differ from the %d sent", len(got), len(sent))
		}
		must(t, client.Close())
		must(t, <-served)
	})
}
