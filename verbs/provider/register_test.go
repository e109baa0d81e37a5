//go:build linux

package provider_test

import (
	"errors"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/provider"
)

var errStandIn = errors.New("the stand-in was tried")

func TestRefusalsPassToRegisteredProviders(t *testing.T) {
	for name, card := range map[string]model.Card{"old firmware": {OldFirmware: true}, "a UAR index above 16 bits": {FirstUAR: 1 << 16}} {
		t.Run(name, func(t *testing.T) {
			model.StartWith(t, model.Machine{Cards: []model.Card{card}})
			if _, err := verbs.Open(""); !errors.Is(err, errors.ErrUnsupported) || !errors.Is(err, errStandIn) {
				t.Errorf("by default: %v", err)
			}
			t.Setenv("RINGLANE_PROVIDER", ` "MLX5" `)
			if _, err := verbs.Open(""); !errors.Is(err, errors.ErrUnsupported) || errors.Is(err, errStandIn) {
				t.Errorf("with mlx5 named: %v", err)
			}
		})
	}
}

// The stand-in plays a libibverbs that has no driver for the card.
func init() {
	provider.Register(provider.Provider{Name: "stand-in", Open: func(provider.Device) (provider.Context, error) { return nil, errStandIn }})
}
