// A real OpenID Connect provider. Anyone can sign in, under any name, as a member of finance.

const { createServer } = require("node:http");
const { generateKeyPairSync } = require("node:crypto");
const { pathToFileURL } = require("node:url");

const server = createServer().listen(0, "127.0.0.1", async () => {
  const { default: Provider } = await import(pathToFileURL(require.resolve("oidc-provider")));
  const issuer = `http://127.0.0.1:${server.address().port}`;
  const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
  const provider = new Provider(issuer, {
    clients: [
      { client_id: "waypost", client_secret: "a secret: 100% + more", redirect_uris: [process.argv[2]] },
    ],
    jwks: { keys: [key] },
    pkce: { required: () => true },
    claims: { email: ["email", "email_verified"], profile: ["roles"] },
    findAccount: (_, sub) => ({
      accountId: sub,
      claims: () => ({
        sub,
        email: `${sub}@example.com`,
        email_verified: true,
        roles: ["finance", "viewer"],
      }),
    }),
  });
  server.on("request", provider.callback());
  console.error(`listening on ${issuer}`);
});
